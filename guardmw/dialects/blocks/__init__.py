"""What Messages and Responses share: a reply made of numbered blocks that open, grow and close.

    frame -> Reader -> parts for the guard
                    -> events, which wait in the Relay for the guard's answer -> Writer -> bytes

A reply that is not streamed takes the same path, spelled out as the events that would have built it.
"""
