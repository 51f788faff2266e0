import gc

gc.set_threshold(200_000)  # as the command does
