"""Metrics as rows of text, for the terminal and for the page."""

from stillhouse.evaluation.metrics import Metrics

_ROWS = (
    ("accuracy", "Accuracy", "{:.1%}"),
    ("accuracy_interval", "95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    ("precision_at_1", "Precision@1", "{:.1%}"),
    ("precision_at_1_interval", "95% interval", "{0[0]:.0%} to {0[1]:.0%}"),
    ("recall_at_5", "Recall@5", "{:.1%}"),
    ("recall_at_10", "Recall@10", "{:.1%}"),
    ("mrr", "MRR", "{:.3f}"),
    ("ndcg_at_10", "nDCG@10", "{:.3f}"),
    ("candidates", "Ranked among", "{:,.0f}"),
    ("parse_rate", "Parse rate", "{:.1%}"),
    ("cut_off_rate", "Cut off", "{:.1%}"),
    ("loss", "Held-out loss", "{:.3f}"),
    ("kl", "KL from teacher", "{:.3f}"),
    ("kl_closed", "Gap closed", "{:.1%}"),
    ("answer_kl", "KL on the answer", "{:.3f}"),
    ("answer_kl_closed", "Gap closed on the answer", "{:.1%}"),
)


def metric_rows(metrics: dict[str, Metrics]) -> list[list[str]]:
    """A label and then a cell for each role."""
    rows = [
        [
            label,
            *("" if figures.get(key) is None else form.format(figures[key]) for figures in metrics.values()),
        ]
        for key, label, form in _ROWS
    ]
    return [row for row in rows if any(row[1:])]
