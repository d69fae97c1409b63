# The Python package and the coracle command, for conda. Build from the top of the repository:
#
#     rattler-build build --recipe native/packaging/conda --output-dir target/conda

package:
  name: coracle
  version: 0.1.0

source:
  path: ../../..

build:
  number: 0
  skip: not linux
  script: ${{ PYTHON }} -m pip install --no-deps --no-build-isolation ./python
  python:
    # The extension uses Python's stable ABI, so one package serves 3.11 and every later version.
    version_independent: true
    entry_points:
      - coracle = coracle.__main__:main

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ stdlib('c') }}
    - ${{ compiler('rust') }} >=1.93
  host:
    - python 3.11.*
    - python-abi3
    - maturin >=1.12.6,<2
    - pip
  # MPI is loaded when a job starts, so that a cluster's own can be used.
  run:
    - python >=3.11
    - numpy >=1.26
  run_constraints:
    - pytorch >=2.9

tests:
  - python:
      imports:
        - coracle
  - script:
      - coracle devices
      - coracle check --device cpu --only gradient

about:
  summary: Tensors and PyTorch models on any GPU, beyond its memory
  license: MIT OR Apache-2.0
  license_file:
    - LICENSE-APACHE
    - LICENSE-MIT
