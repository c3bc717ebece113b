"""The kernels under SyncBatchNorm, which the CPU lacks. They take CPU tensors of shape (n, c)."""


def stats(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


def gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (invstds**-2 - eps + (means - mean) ** 2) / total
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def normalize(x, weight, bias, mean, invstd, eps):
    return (x - mean) * invstd * weight + bias


def backward_sums(dy, x, mean, invstd, weight, *wanted):
    moment = (dy * (x - mean)).sum(0)
    return dy.sum(0), moment, moment * invstd, dy.sum(0)


def backward(dy, x, mean, invstd, weight, dy_sum, moment, counts):
    return (dy - (dy_sum + (x - mean) * invstd**2 * moment) / counts.sum()) * invstd * weight


KERNELS = {
    "batch_norm_stats": stats,
    "batch_norm_gather_stats_with_counts": gather_stats,
    "batch_norm_elemt": normalize,
    "batch_norm_backward_reduce": backward_sums,
    "batch_norm_backward_elemt": backward,
}
