"""
The singular kernel is spiked and smooth
========================================

The kernel ``distance ** -0.49`` returns every training label exactly, but only in a thin spike.
Between the spikes it is a local mean, so its risk falls with more data. One nearest neighbor also
interpolates, and its risk stays at the noise variance.

Bands are 95% confidence intervals over seeds.
"""

import matplotlib.pyplot as plt
import numpy as np
from _study import QUICK, compute_excess_risks, report_curve
from sklearn.neighbors import KNeighborsRegressor

from sklearn_smoother import SingularKernelRegressor

noise, rng = 0.5, np.random.default_rng(0)
x = rng.random(60)
y = np.sin(2 * np.pi * x) + noise * rng.standard_normal(len(x))
kernel = SingularKernelRegressor(bandwidth=0.15).fit(x[:, None], y)
# Include the training points, because a uniform grid would miss the spikes.
grid = np.union1d(np.linspace(0, 1, 4000), x)

figure, (fit_ax, risk_ax) = plt.subplots(
    1, 2, figsize=(11, 3.8), width_ratios=[3, 2], layout="constrained"
)
fit_ax.plot(grid, kernel.predict(grid[:, None]), linewidth=0.8, label="singular kernel")
fit_ax.plot(grid, np.sin(2 * np.pi * grid), "k--", linewidth=1, label="signal")
fit_ax.plot(x, y, "k.", markersize=4, label="training rows")
fit_ax.set(title="One fit", xlabel="x", ylabel="y")
fit_ax.legend()
print(f"Largest training residual: {abs(kernel.predict(x[:, None]) - y).max():.1g}")
for description, queries in [
    ("at the training rows", x[:, None]),
    ("elsewhere", rng.random((2000, 1))),
]:
    print(f"Effective neighbors {description}: {kernel.smoother_.effective_neighbors(queries):.1f}")

sizes, n_seeds = ([64, 256], 3) if QUICK else ([64, 256, 1024, 4096, 16384], 8)
print(f"Model 1, noise {noise}: excess risk at n = {sizes}")
for name, estimator in [
    ("singular kernel", SingularKernelRegressor()),
    ("one nearest neighbor", KNeighborsRegressor(1)),
]:
    risks = compute_excess_risks(estimator, 1, sizes, n_seeds, noise=noise)
    report_curve(risk_ax, sizes, risks, name)
    print(f"    log-log slope: {np.polyfit(np.log(sizes), np.log(risks.mean(axis=0)), 1)[0]:.2f}")
risk_ax.set(xscale="log", yscale="log", xlabel="Training rows", ylabel="Excess risk")
risk_ax.set_title(f"Model 1, noise {noise}")
risk_ax.legend()
plt.show()
