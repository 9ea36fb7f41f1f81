"""The engine for agents that store each session as a JSON Lines log.

An adapter defines the location of its files (`store.Store`) and the meaning of its lines (`format.Format`), and
`adapter.JsonlAdapter` implements the rest. An adapter whose log is neither linear nor parent-linked can still use
`lines`, `listing.ListingCache` and `store.choose_import_time`.
"""
