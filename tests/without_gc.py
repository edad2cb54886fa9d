"""For the fork server, where collections would only slow the imports down."""

import gc

gc.disable()
