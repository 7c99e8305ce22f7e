from .layout import Array, Float64Array

def compute_exp(x: Float64Array, out: Float64Array) -> None: ...
def compute_logistic_gradients(
    raw_predictions: Float64Array,
    y: Float64Array,
    slope: float,
    negative_gradients: Float64Array,
    hessians: Float64Array,
) -> None: ...
def compute_softmax_gradients(
    raw_predictions: Float64Array,
    y: Float64Array,
    negative_gradients: Float64Array,
    hessians: Float64Array,
) -> None: ...
def scale_coefficients(
    raw_predictions: Float64Array,
    baseline: float,
    label_scales: Float64Array,
    weights: Float64Array,
    negative_gradients: Float64Array,
    prediction_coefficients: Float64Array,
) -> None: ...
def compute_exprel(x: Float64Array, out: Float64Array) -> None: ...
def compute_tweedie_gradients(
    raw_predictions: Float64Array,
    y: Float64Array,
    power: float,
    label_factor: float,
    prediction_factor: float,
    negative_gradients: Float64Array,
    hessians: Float64Array,
) -> None: ...
def linearize_irls_gradients(
    raw_predictions: Float64Array,
    baseline: float,
    label_scales: Float64Array,
    weights: Float64Array,
    irls_weights: Float64Array,
    link_slopes: Float64Array,
    negative_gradients: Float64Array,
    hessians: Float64Array,
) -> None: ...
def add_leaf_values(
    buckets: Array, bucket_values: Float64Array, use_float32: bool, raw_predictions: Float64Array
) -> None: ...
def accumulate_bucket_stats(
    buckets: Array,
    count_weights: Float64Array,
    weights: Float64Array,
    negative_gradients: Float64Array,
    hessians: Float64Array,
    out: Float64Array,
) -> float: ...
