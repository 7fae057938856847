"""The one address that clients see. It picks workers, and passes their answers on."""
