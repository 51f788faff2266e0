"""The engine that runs stages as the stock library's own collectives. Only some modules need torch."""
