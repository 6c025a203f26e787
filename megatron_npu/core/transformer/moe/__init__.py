"""The Mixture-of-Experts layer: router, dispatchers and experts. Start reading at `moe_layer.py`.

The words that this package uses:

    slot       one of a token's top-k choices. It is empty if the choice was dropped or went to a zero expert.
    row        the copy of a token's hidden state that goes to one expert
    probs      the router's weights, one for each row
    dispatch   sending rows to their experts
    combine    sending the experts' outputs back, and summing them for each token
    owner      a rank of the expert-parallel group, which holds a range of the experts
    shard      a rank of the expert tensor-parallel group, which holds part of the width of each local expert
"""
