"""Pickling of rows and results: quick for plain data, and complete for closures and `__main__`."""

import pickle


def dumps(value: object) -> bytes:
    """Pickle a value so that another process can load it. Raises what pickle raises."""
    try:
        data = pickle.dumps(value, 5)
        # Plain pickle names a class of `__main__`, which is another module in the receiver.
        if b"__main__" not in data:
            return data
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    import cloudpickle

    return bytes(cloudpickle.dumps(value, 5))
