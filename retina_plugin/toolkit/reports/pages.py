"""An HTML page that needs no other file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from retina_plugin.files import atomic_write


def write_page(template: str, path: Path, /, **values: Any) -> Path:
    """Fill a template of this folder, keeping `values` as text, and give the page's path."""
    source = Path(__file__).with_name(template).read_text(encoding='utf-8')
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(values)
    with atomic_write(path) as file:
        file.write(page.encode(errors='backslashreplace'))
    return path


def embedded(picture: Image.Image) -> str:
    """A base64 JPEG."""
    picture.save(buffer := io.BytesIO(), 'JPEG', quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
