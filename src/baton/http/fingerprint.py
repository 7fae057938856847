"""A model's fingerprint: what two workers must agree on before one can use the other's KV cache."""

Fingerprint = dict[str, str | int | float | bool]


def first_difference(one: Fingerprint, other: Fingerprint) -> str | None:
    return next((field for field in {**one, **other} if one.get(field) != other.get(field)), None)


def describe_mismatch(prefill: Fingerprint, decode: Fingerprint) -> str | None:
    if (field := first_difference(prefill, decode)) is None:
        return None
    return (
        f"the workers cannot pair: {field} is {prefill.get(field)!r} on prefill and "
        f"{decode.get(field)!r} on decode; start both with the same model and settings"
    )
