"""The paper's evaluation protocols, and scoring by pycocotools and lvis."""

lazy from petdino_core.evaluation.formatting import describe_conditions as describe_conditions
lazy from petdino_core.evaluation.formatting import format_ap as format_ap
lazy from petdino_core.evaluation.formatting import format_summary_table as format_summary_table
lazy from petdino_core.evaluation.formatting import format_title as format_title
lazy from petdino_core.evaluation.planning import make_plan as make_plan
lazy from petdino_core.evaluation.running import Evaluation as Evaluation
lazy from petdino_core.evaluation.running import evaluate as evaluate
lazy from petdino_core.evaluation.running import run_plan as run_plan
lazy from petdino_core.evaluation.scoring import Scores as Scores
lazy from petdino_core.evaluation.scoring import score as score
