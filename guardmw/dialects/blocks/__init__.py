"""What Messages, Responses and Interactions share: a reply made of numbered blocks that open, grow and close.

    frame -> BlockReader -> events for the guard
                         -> parts, which wait in PendingParts for the guard's answer -> Builder -> bytes

A reply that is not streamed takes the same path, spelled out as the parts that would have built it.
"""
