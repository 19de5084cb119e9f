from typing import Any

MISSING: object

def look_up(holder: object, name: str) -> Any: ...
def same_items(collection: Any, items: tuple[Any, ...]) -> bool: ...
def same_bits(a: Any, b: Any) -> bool: ...

class State:
    bindings: list[tuple[Any, str, Any]]
    collections: list[tuple[Any, tuple[Any, ...]]]
    arrays: list[tuple[Any, Any]]
    tables: list[tuple[Any, Any]]
    def holds(self) -> bool: ...
