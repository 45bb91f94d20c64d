"""Compares banks' estimates with their accuracy on other images, and fits `IMAGE_VARIANCE`.

python tests/benchmarks/estimates.py RECORDS_DIRECTORY

A record is a pickled dict for one bank: `domain`, `example_counts`, `default_threshold`, and a list of `ImageMatches`
for each of `held_out_single`, `held_out_multi`, `evaluation_single` and `evaluation_multi`. Load only your own pickles.
"""

import argparse
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petdino_core.extraction.estimation import IMAGE_VARIANCE, count_missing_images, estimate_aps
from petdino_core.extraction.matching import RankedMatches
from petdino_core.extraction.thresholds import choose_thresholds

VARIANCES = (0, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
FITTED_COVERAGE = 0.9


@dataclass
class Trial:
    domain: str
    held_out: RankedMatches
    example_counts: np.ndarray
    true_ap50: float

    def estimate_ap50(self, image_variance):
        return estimate_aps(self.held_out, self.example_counts, image_variance)[0]

    def is_covered(self, image_variance):
        interval = self.estimate_ap50(image_variance)
        return interval.low <= self.true_ap50 <= interval.high


def fit_image_variance(trials):
    """Return the lowest value whose intervals hold `FITTED_COVERAGE` of the time."""
    for variance in VARIANCES:
        if sum(trial.is_covered(variance) for trial in trials) >= FITTED_COVERAGE * len(trials):
            return variance
    return VARIANCES[-1]


def compute_best_f1(ranked):
    """Over all boxes, with the best threshold for each class: Dinkelbach's iteration finds them exactly."""
    curves = [np.r_[0, ranked.is_correct[ranks, 0].cumsum()] for ranks in ranked.ranks_by_label]
    f1 = 0
    for _ in range(20):
        detected = [np.argmax(2 * correct - f1 * np.arange(len(correct))) for correct in curves]
        correct_count = sum(curve[count] for curve, count in zip(curves, detected, strict=True))
        f1 = 2 * correct_count / (sum(detected) + ranked.target_counts.sum())
    return f1


def compute_f1_ratio(record):
    """Return the F1 at the chosen thresholds, relative to that at the best ones."""
    thresholds = choose_thresholds(RankedMatches(record["held_out_single"]), record["default_threshold"])
    ranked = RankedMatches(record["evaluation_single"])
    detected, correct = ranked.count_detections(thresholds)
    return 2 * correct.sum() / (detected.sum() + ranked.target_counts.sum()) / max(compute_best_f1(ranked), 1e-9)


def print_row(name, records, trials, variances):
    rows = []
    for trial in trials:
        variance = variances[trial.domain]
        interval = trial.estimate_ap50(variance)
        rows.append((interval.value - trial.true_ap50, trial.is_covered(variance), interval.high - interval.low))
    cells = ["-"] * 4
    if rows:
        errors, covered, widths = np.transpose(rows)
        cells = f"{abs(errors).mean():.1f}", int(covered.sum()), f"{widths.mean():.0f}", (errors > 15).sum()
    f1_ratio = np.mean([compute_f1_ratio(record) for record in records])
    print("", name, len(records), len(trials), *cells, f"{f1_ratio:.0%}", "", sep=" | ")


def print_report(records):
    """Each domain's intervals use the `IMAGE_VARIANCE` that is fitted on the other domains."""
    trials = []
    for record in records:
        held_out = RankedMatches(record["held_out_multi"])
        if not count_missing_images(held_out, record["example_counts"]):
            true_ap50 = 100 * RankedMatches(record["evaluation_multi"]).compute_aps()[:, 0].mean()
            trials.append(Trial(record["domain"], held_out, record["example_counts"], true_ap50))
    domains = sorted({record["domain"] for record in records})
    variances = {domain: fit_image_variance([x for x in trials if x.domain != domain]) for domain in domains}
    print(" | Domain | Banks | With an estimate | Mean error | Range holds | Width | Over 15 too high | F1 |")
    for domain in domains:
        domain_records = [record for record in records if record["domain"] == domain]
        print_row(domain, domain_records, [trial for trial in trials if trial.domain == domain], variances)
    print_row("all", records, trials, variances)
    print(f"IMAGE_VARIANCE: {IMAGE_VARIANCE}; refitted: {fit_image_variance(trials)}; without each domain: {variances}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    print_report([pickle.loads(path.read_bytes()) for path in sorted(parser.parse_args().directory.glob("*.pkl"))])


if __name__ == "__main__":
    main()
