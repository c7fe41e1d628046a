"""Put the top-level zoo_configs/ into the wheel, which pyproject.toml can't do while it finds packages by itself."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[*find_namespace_packages(include=["sb3_extra", "sb3_extra.*"]), "sb3_extra.zoo_configs"],
    package_dir={"sb3_extra.zoo_configs": "zoo_configs"},
)
