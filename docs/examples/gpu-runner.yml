# A GitHub Actions workflow for a self-hosted runner with an NVIDIA card, nvcc and compute-sanitizer.
# Copy it to .github/workflows/. Set --fail-under a little below what your card measures.
name: GPU
on:
  push:
    branches: [main]
  workflow_dispatch:

jobs:
  report:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/installed
      - run: make gpu-report PYTHON=.venv/bin/python STAGES="tests sanitizer profile"
      - run: make bench ARGS="-k test_whole_step --peers=transformers --fail-under=1.5"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: reports/
