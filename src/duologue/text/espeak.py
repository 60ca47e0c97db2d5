"""The only module that touches espeak-ng, which is GPL. Codec, Moshi and listener never load it."""

import ctypes
import functools
import re
import threading
import unicodedata

import espeakng_loader

from duologue.errors import DuologueError

# Constants from espeak-ng's speak_lib.h.
_NO_PLAYBACK = 2
_DO_NOT_EXIT = 0x8000
_UTF8 = 1
_IPA = 2

_lock = threading.Lock()  # espeak-ng keeps its state in globals


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    data = espeakng_loader.get_data_path()
    library.espeak_Initialize(_NO_PLAYBACK, 0, data.encode(), _DO_NOT_EXIT)
    # "en" is the accent that the teacher was trained to read, so the voice expects it too.
    if library.espeak_SetVoiceByName(b"en") != 0:
        raise DuologueError(f"espeak-ng cannot read {data}. Install Duologue under a shorter path.")
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    return library


def phonemize(text: str) -> str:
    """English text -> IPA, one code point per symbol, with spaces and without punctuation."""
    encoded = text.encode()
    cursor = ctypes.c_char_p(encoded)
    clauses = []
    with _lock:
        while cursor.value:  # each call reads one clause and moves the cursor
            clauses.append(_library().espeak_TextToPhonemes(ctypes.byref(cursor), _UTF8, _IPA))
    without_language_marks = re.sub(r"\([^)]*\)", "", b" ".join(clauses).decode())
    return " ".join(unicodedata.normalize("NFD", without_language_marks).split())
