"""Small models in training mode, each with something that the optimizer rewrites."""

import numpy as np
from small_models import build


def cnn():
    """Its running statistics are not graph outputs, which is how PyTorch exports them."""
    norm = "BatchNormalization<training_mode = 1, momentum = 0.8>"
    return build(
        "(float[n, 3, 16, 16] x) => (float[n, 4] y)",
        f"""c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1); n1, m1, v1 = {norm}(c1, s1, t1, mean1, var1)
        r1 = Relu(n1); c2 = Conv(r1, w2)
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(c2)
        n2, m2, v2 = {norm}(p, s2, t2, mean2, var2); r2 = Relu(n2); g = GlobalAveragePool(r2)
        f = Flatten(g); d = Dropout(f, ratio, yes); y = Gemm<transB = 1>(d, w3, b3)""",
        w1=(32, 3, 3, 3),
        w2=(16, 32, 1, 1),
        w3=(4, 16),
        b3=(4,),
        **dict.fromkeys(("b1", "s1", "t1", "mean1"), (32,)),
        **dict.fromkeys(("s2", "t2", "mean2"), (16,)),
        var1=np.ones(32, np.float32),
        var2=np.ones(16, np.float32),
        ratio=0.25,
        yes=True,
    )


def transformer():
    """Only the first token is used. The biases start at zero and the scales at one."""
    heads = "; ".join(
        f"{n}0 = MatMul(x, w{n}); {n}1 = Add({n}0, b{n}); {n}2 = Reshape({n}1, split);"
        f" {n} = Transpose<perm = {perm}>({n}2)"
        for n, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return build(
        "(float[4, 16, 32] x) => (float[4, 4] y)",
        f"""{heads}; s0 = MatMul(q, k); s = Mul(s0, temperature); p0 = Softmax(s)
        p = Dropout(p0, ratio, yes); a0 = MatMul(p, v); a1 = Transpose<perm = [0, 2, 1, 3]>(a0)
        a = Reshape(a1, merge); o = MatMul(a, wo); r = Add(x, o)
        h = LayerNormalization(r, scale1, shift1); f0 = MatMul(h, up); f1 = Gelu(f0)
        f = MatMul(f1, down); t = Add(h, f); u = LayerNormalization(t, scale2, shift2)
        first = Gather<axis = 1>(u, zero); y = MatMul(first, head)""",
        opset=20,
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (32, 32)),
        **dict.fromkeys(("bq", "bk", "bv", "shift1", "shift2"), np.zeros(32, np.float32)),
        **dict.fromkeys(("scale1", "scale2"), np.ones(32, np.float32)),
        up=(32, 128),
        down=(128, 32),
        head=(32, 4),
        split=[4, 16, 2, 16],
        merge=[4, 16, 32],
        temperature=0.25,
        zero=0,
        ratio=0.1,
        yes=True,
    )


def towers(count=8):
    shapes = {"w": (32, 32), "b": (32,), "s": (32,), "t": (32,), "v": (4, 32), "c": (4,)}
    numbers = range(count)
    body = "; ".join(
        f"g{i} = Gemm<transB = 1>(x{i}, w{i}, b{i}); n{i} = LayerNormalization(g{i}, s{i}, t{i});"
        f" r{i} = Relu(n{i}); o{i} = Gemm<transB = 1>(r{i}, v{i}, c{i}); y{i} = Tanh(o{i})"
        for i in numbers
    )
    parts, results = (", ".join(f"{letter}{i}" for i in numbers) for letter in "xy")
    return build(
        f"(float[4, {32 * count}] x) => (float[4, 4] y)",
        f"{parts} = Split<axis = 1, num_outputs = {count}>(x); {body};"
        f" all = Concat<axis = 1>({results}); y = MatMul(all, head)",
        head=(4 * count, 4),
        **{f"{name}{i}": shape for i in numbers for name, shape in shapes.items()},
    )
