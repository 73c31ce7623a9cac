import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (HERE / "asyncrl/__init__.py").read_text())

# CONTRIBUTING.md says how these lower bounds are tested.
setup(
    name="asyncrl",
    version=VERSION,
    description="Asynchronous reinforcement learning on CPUs",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    packages=find_packages(include=["asyncrl", "asyncrl.*"]),
    package_data={"asyncrl": ["py.typed"]},
    entry_points={"console_scripts": ["asyncrl = asyncrl.cli.main:main"]},
    python_requires=">=3.11",
    install_requires=[
        "ale-py>=0.12",
        "cloudpickle>=2.2.1",
        "filelock>=3.12",
        "gymnasium>=1.1",
        "numba>=0.59.1",
        "numpy>=1.26.4",
        "opencv-python-headless>=4.8.1.78",
        "platformdirs>=4",
        "pydantic>=2.7",
        "rich>=13",
        "safetensors>=0.4",
        "threadpoolctl>=3.1",
        "tomli-w>=1",
        "torch>=2.6",
    ],
    extras_require={
        "docs": ["mkdocs>=1.6,<2", "mkdocstrings[python]>=1", "pygments>=2.18"],
        "minari": ["minari[hdf5]>=0.5", "pillow>=10"],
        "mlflow": ["alembic>=1.13", "mlflow-skinny>=3.19", "sqlalchemy>=2"],
        "mujoco": ["gymnasium[mujoco]"],
        "onnx": ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.5"],
        "pettingzoo": ["pettingzoo>=1.25"],
        "plot": ["matplotlib>=3.9"],
        "ray": ["ray>=2.61"],
        "render": ["pygame-ce>=2.5"],
        "s3": ["s3fs>=2025.1"],
        "tensorboard": ["tensorboard>=2.18"],
        "tune": ["optuna>=4"],
        "video": ["imageio-ffmpeg>=0.5"],
        "dev": [
            "import-linter",
            "ipykernel",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
    },
)
