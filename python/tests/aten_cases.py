"""Expressions that reach the rows of the table of ATen ops, with semicolons between them.

x is [2, 4, 6, 6], p is like it and within (0.1, 0.9), m is [4, 4], and i has integers below 4.
"""

GROUPS = {
    "unary": """
        torch.abs(p); torch.acos(p); torch.asin(p); torch.asinh(p); torch.atan(p); torch.atanh(p);
        torch.ceil(p); torch.cos(p); torch.cosh(p); torch.erf(p); torch.erfc(p); torch.erfinv(p);
        torch.exp(p); torch.exp2(p); torch.expm1(p); torch.floor(p); torch.log(p); torch.log10(p);
        torch.log1p(p); torch.log2(p); torch.neg(p); torch.reciprocal(p); torch.round(p);
        torch.rsqrt(p); torch.sign(p); torch.sin(p); torch.sinh(p); torch.sqrt(p); torch.tan(p);
        torch.tanh(p); torch.trunc(p); torch.lgamma(p); torch.isinf(p); torch.isnan(p);
        torch.isfinite(p); torch.logical_not(p); torch.sigmoid(p); (p + 1).acosh();
        p.detach().digamma(); x.round(decimals=1); ~i;
        (1 / x.detach().round()).nan_to_num(posinf=3);
    """,
    "activations": """
        F.relu(x * 3); F.silu(x * 3); F.mish(x * 3); F.hardswish(x * 3); F.hardsigmoid(x * 3);
        F.hardtanh(x * 3); F.leaky_relu(x * 3); F.glu(x * 3); F.gelu(x * 3); F.elu(x * 3);
        F.selu(x * 3); F.celu(x * 3); F.softplus(x * 3); F.logsigmoid(x * 3); F.relu6(x * 3);
        F.softsign(x * 3); F.tanhshrink(x * 3); F.gelu(x, approximate='tanh'); F.prelu(x, m[0]);
        x.softmax(1); x.log_softmax(-1);
    """,
    "binary": """
        x + p; x - p; x * p; x / p; x % p; x // p; x == p; x != p; x < p; x <= p; x > p; x >= p;
        x + 0.3; x - 0.3; x * 0.3; x / 0.3; x % 0.3; x == 0.3; x != 0.3; x < 0.3; x <= 0.3; x > 0.3;
        x >= 0.3; i & (i + 1); i & 2; i | (i + 1); i | 2; i ^ (i + 1); i ^ 2; i << (i + 1); i << 2;
        i >> (i + 1); i >> 2; i // (i + 1); i // 2; i % (i + 1); i % 2; i ** (i + 1); i ** 2;
        torch.atan2(x, p); torch.hypot(x, p); torch.maximum(x, p); torch.minimum(x, p);
        torch.fmod(x, p); torch.copysign(x, p); torch.logical_and(x, p); torch.logical_or(x, p);
        torch.logical_xor(x, p); 2 - x; 2 ** x; p ** x; x ** 2; x.add(p, alpha=2);
        x.sub(p, alpha=2); torch.rsub(x, p); i / 3; i * 0.5; x.div(p, rounding_mode='trunc');
        x.clamp(-1, 0.5); x.clamp(min=p); x.lerp(p, 0.3); x.lerp(p, p); x.fmod(0.7); x.copysign(-1);
        torch.bitwise_left_shift(i, i); torch.bitwise_right_shift(i, i);
        torch.bitwise_left_shift(i, 2); torch.bitwise_right_shift(i, 1); torch.where(x > 0, x, p);
        torch.where(x > 0, 1.0, p); torch.where(x > 0, p, 2); torch.where(x > 0, 1, 2);
        x.masked_fill(p > 0.5, -1); x.masked_fill(p > 0.5, m[0, 0]); (x > 0) + (p > 0.5);
    """,
    "creation": """
        torch.arange(5); torch.arange(1, 2, 0.3); torch.zeros(2, 3);
        torch.ones(2, dtype=torch.bool); torch.full((2,), 2**40);
        torch.full_like(x, 2, dtype=torch.int32); x.new_ones(3); torch.eye(3);
        torch.linspace(0, 1, 5); torch.tensor([1.0, 2.0]); x.clone().fill_(2);
        x.clone().fill_(m[0, 0]); x.new_empty(3).zero_(); x.half().float(); x.long(); x.bool();
        x.to(torch.bfloat16);
    """,
    "shapes": """
        x.permute(3, 0, 2, 1).reshape(6, -1); m.expand(2, -1, -1); x.flip(1, 3); m.repeat(2, 1, 3);
        x.split([1, 3], 1); x.chunk(4, 2); x.unbind(1); x.diagonal(1, 2, 3); x.unfold(2, 3, 2);
        x.roll((1, -2), (2, 3)); x.roll(5); x.tril(-1); x.triu(1); torch.stack([x, p], 2);
        torch.cat([x, torch.empty(0), p], 1); torch.cat([m, i[None, :4]]); F.pixel_shuffle(x, 2);
        F.pixel_unshuffle(x, 3); x[:1, None].squeeze(); m.squeeze(); m.squeeze(0); x[:, -1, 1:5:2];
        m.t(); F.pad(x, (1, -2, 0, 3), value=2); F.pad(x, (1, 2, 2, 1), 'reflect');
        F.pad(x, (1, 2, 2, 1), 'replicate'); F.pad(x, (1, 2, 2, 1), 'circular');
        F.pad(i, (1, 1), value=-100); F.unfold(x, 3, 2, 1, 2); F.fold(F.unfold(x, 2), (6, 6), 2);
        m.repeat_interleave(2, 1); torch.diag_embed(m); torch.meshgrid(m[0], m[1], indexing='xy');
        put(x, (slice(None), 1), p[:, 0]); put(x, (..., slice(-4, None)), 0);
        put(x, (..., slice(1, None, 2)), p[..., :3]); m.diagonal_scatter(m[0, :3], 1);
        x.as_strided((3, 4), (7, 2), 5); (m.T * 2).as_strided((2, 3), (1, 5));
    """,
    "indices": """
        x[:, i]; x[i % 2, :, -i]; x[:, i[:, None], i]; x.index_select(1, i);
        m.gather(1, i[None, :4]); m.scatter(0, i[None, :4], m[:1]); m.scatter(0, i[None, :4], 2.0);
        m.scatter_add(0, i[None, :4], m[:1]); m.scatter_reduce(0, i[None, :4], m[:1] * 2, 'amax');
        m.index_add(0, i[:4], m, alpha=2); m.index_put((i, i), p[0, 0, 0], accumulate=True);
        put(x, (slice(None), i[:1]), 3); put(x, p > 0.5, 0); put(m, m[0] > 0, m[1]);
        x.masked_scatter(p > 0.5, p); F.one_hot(i, 4); F.embedding(i, m, padding_idx=1);
        torch.searchsorted(m.sort()[0], m * 0.9); torch.bucketize(x, m[0].sort()[0]);
        torch.isin(i, i[:2], invert=True);
    """,
    "reductions": """
        x.sum(); x.sum(1); x.mean(); x.mean(1); x.max(); x.max(1); x.min(); x.min(1); x.argmax();
        x.argmax(1); x.argmin(); x.argmin(1); x.var(); x.var(1); x.std(); x.std(1); x.amax();
        x.amax(1); x.amin(); x.amin(1); p[0, 0].prod(); p.prod(1); x.sum((1, 2), True); i.sum();
        (x > 0).sum(1); (x > 2).any(); (x > 1).any(1); (x > 2).any((1, 2)); (x > -2).all();
        (x > -1).all(1); x.logsumexp(1); torch.var_mean(x, 1, correction=0); x.norm(dim=1);
        x.norm(1); F.normalize(x); x.cumsum(1); (x > 0).cumsum(1); p.cumprod(1); x.cummax(1);
        x.cummin(1); x.logcumsumexp(1); x.sort(1, True); x.sort(stable=True); x.topk(2);
        x.kthvalue(2); x.median(1); x.detach().histc(4, -1, 1);
    """,
    "layers": """
        m @ m; x @ p; m.mm(m); x[0].bmm(p[0]); F.linear(m, m, m[0]); m.addmm(m, m, beta=2, alpha=3);
        x[0].baddbmm(x[1], p[0]); m[0].dot(m[1]); m.mv(m[0]); torch.einsum('abij,cb->acj', x, m);
        torch.cdist(x[0], p[0], 1); F.conv1d(x[0], p[0, :, :, :3], m[0], 2);
        F.conv2d(x, p[:, :2, :3, :2], None, 1, 'same', 1, 2);
        F.conv3d(x[None], p[None, :, :2, :3, :3], padding=1);
        F.conv_transpose2d(x, p.view(4, 2, 6, 6), None, 2, 1, 1); sdpa(x, p, x, is_causal=True);
        sdpa(x, p[:, :2], x[:, :2], enable_gqa=True, scale=0.3); sdpa(x, p, x, p[0, 0] > 0.7);
        sdpa(x[0], p[0], x[1], p[1]); sdpa(x[None], p[None], x[None, ..., :3]);
        sdpa(x, p[:1], x[:1]); sdpa(m, m, m); F.layer_norm(x, (6,), p[0, 0, 0], x[0, 0, 0]);
        F.rms_norm(x, (6, 6), p[0, 0]); F.group_norm(x, 2, m[0], m[1]);
        F.instance_norm(x, weight=m[0]); F.batch_norm(x, None, None, m[0], m[1], True);
        F.batch_norm(x, m[0].detach(), m[1].detach().abs());
    """,
    "windows": """
        F.max_pool1d(x[0], 2); F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool3d(x, 2);
        F.max_pool2d(x, 2, return_indices=True); F.max_pool3d(x, 2, return_indices=True);
        F.avg_pool1d(x[0], 2); F.avg_pool2d(x, 3, 2, 1, count_include_pad=False);
        F.avg_pool3d(x, 2); F.adaptive_avg_pool2d(x, (4, 3)); F.adaptive_avg_pool3d(x, (3, 4, 2));
        F.adaptive_max_pool2d(x, 4); F.grid_sample(x, p[..., :2], align_corners=False);
        F.grid_sample(x[None], p[None, ..., :3], align_corners=True);
        F.interpolate(x[0], scale_factor=1.5, mode='nearest');
        F.interpolate(x, scale_factor=1.5, mode='nearest');
        F.interpolate(x[None], scale_factor=1.5, mode='nearest');
        F.interpolate(x[0], scale_factor=1.5, mode='nearest-exact');
        F.interpolate(x, scale_factor=1.5, mode='nearest-exact');
        F.interpolate(x[None], scale_factor=1.5, mode='nearest-exact');
        F.interpolate(x[0], 4, mode='linear');
        F.interpolate(x, 9, mode='bilinear', align_corners=True);
        F.interpolate(x[None], 5, mode='trilinear'); F.interpolate(x, 8, mode='bicubic');
        F.interpolate(x, 4, mode='bilinear', antialias=True);
        F.interpolate(x, 4, mode='bicubic', antialias=True);
    """,
    "losses": """
        F.cross_entropy(m, i[:4], m[0].detach().abs(), ignore_index=1, label_smoothing=0.1);
        F.cross_entropy(x, p, reduction='sum'); F.nll_loss(m, i[:4], reduction='none');
        F.binary_cross_entropy_with_logits(x, p.detach());
        F.binary_cross_entropy(p, (x > 0).float()); F.mse_loss(x, p); F.l1_loss(x, p);
        F.smooth_l1_loss(x, p); F.kl_div(x, p, reduction='sum'); F.cosine_similarity(x, p);
    """,
    "science": """
        torch.fft.fft(x); torch.fft.ifft(x); torch.fft.rfft(x); torch.fft.fft2(x);
        torch.fft.ifft2(x); torch.fft.rfft2(x); torch.fft.fftn(x); torch.fft.ifftn(x);
        torch.fft.rfftn(x); torch.fft.irfft(torch.complex(x, p));
        torch.fft.irfft2(torch.complex(x, p)); torch.fft.irfftn(torch.complex(x, p));
        torch.view_as_real(torch.polar(p, x).conj() * 2);
        torch.view_as_complex(x[..., :2].contiguous()).angle(); torch.complex(x, p).real;
        torch.complex(x, p).imag; torch.linalg.inv(m @ m.T + torch.eye(4));
        torch.linalg.det(m @ m.T + torch.eye(4)); torch.linalg.slogdet(m @ m.T + torch.eye(4));
        torch.linalg.cholesky(m @ m.T + torch.eye(4)); torch.linalg.matrix_exp(m);
        torch.linalg.solve(m + 4 * torch.eye(4), m);
    """,
}
CASES = {name: [it.strip() for it in text.split(";")[:-1]] for name, text in GROUPS.items()}
