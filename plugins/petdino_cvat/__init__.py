"""A CVAT auto-annotation function: `cvat-cli task auto-annotate ID --function-module petdino_cvat -p bank=str:FILE`."""

lazy from petdino_cvat.function import create as create
