# Type checkers find no py.typed for a module that is a single file, so this stands for facedex.py.
from flows.api import Gallery as Gallery
from schemas.errors import FacedexError as FacedexError
