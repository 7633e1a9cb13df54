import torch


def attend(q, k, v, scale):
    return (torch.softmax(q.float() @ k.float().mT * scale, -1) @ v.float()).to(q.dtype)
