"""What two workers must agree on before one can use the other's KV."""

Fingerprint = dict[str, str | int | float | bool]


def describe_mismatch(prefill: Fingerprint, decode: Fingerprint) -> str | None:
    for field in {**prefill, **decode}:
        if prefill.get(field) != decode.get(field):
            return (
                f"the workers cannot pair: {field} is {prefill.get(field)!r} on prefill and "
                f"{decode.get(field)!r} on decode; start both with the same model and settings"
            )
    return None
