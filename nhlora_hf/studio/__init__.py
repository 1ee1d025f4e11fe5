"""The browser app. Its pages are built from `frontend/` into `static/`."""
