from tests.support.helpers import pair, station

__all__ = ["pair", "station"]
