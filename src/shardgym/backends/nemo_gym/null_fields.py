"""What a server's requests make of a null in a row. This runs in Gym's interpreter, and imports nothing of ours."""

from typing import Any

REFUSED, TAKEN, REQUIRED = "refused", "taken", "required"
#: Stands for each key that no request names.
OTHERS = "*"
_WHOLE_ROW_PATHS = ("/run", "/verify", "/reset")


def null_fields(app: Any) -> dict[str, str]:
    """By key, one of the three words. Where requests differ, the one that gives the reward decides."""
    bodies = {
        route.path: route.body_field for route in app.router.routes if getattr(route, "body_field", None)
    }
    found: dict[str, str] = {}
    for path in (*_WHOLE_ROW_PATHS, "/seed_session"):
        model: Any = bodies[path].field_info.annotation if path in bodies else None
        for name, field in getattr(model, "model_fields", {}).items():
            key = field.alias or name
            found.setdefault(
                key, REFUSED if _refuses(model, key) else REQUIRED if field.is_required() else TAKEN
            )
        if path in _WHOLE_ROW_PATHS and getattr(model, "model_config", {}).get("extra") == "forbid":
            found[OTHERS] = REFUSED
    return found


def _refuses(model: Any, key: str) -> bool:
    """By trying, as a validator may take a null that the field's type does not."""
    from pydantic import ValidationError

    try:
        model.model_validate({key: None})
    except ValidationError as error:
        return any(each["loc"][:1] == (key,) for each in error.errors())
    except Exception:  # A validator of the whole request, which has missed the other keys.
        return False
    return False
