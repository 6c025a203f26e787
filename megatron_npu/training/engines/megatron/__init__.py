"""The engine of `pretrain`: our own GPT model, under TP, PP, CP and EP."""
