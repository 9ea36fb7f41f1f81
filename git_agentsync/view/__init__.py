"""Convert agent-independent events to documents and to input for other agents. No hook imports this package."""

OUTPUT_FORMATS = ("text", "md", "json", "html")
