#!/bin/sh
# Install a wheel, and the committed tree through git, and train from each outside the checkout.
# Usage: package.sh PYTHON, whose environment supplies the dependencies.
set -eu
python=$1
repository=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$repository" source
"$python" -m pip wheel -q --no-deps -w wheels ./source
"$python" -m pip install -q --no-deps --target from-wheel wheels/*.whl
"$python" -m pip install -q --no-deps --target from-git "git+file://$repository"
rm -rf source

for target in from-wheel from-git; do
    test -f $target/sb3_extra/py.typed
    test -f $target/sb3_extra/zoo_configs/sdac.yml
    PYTHONPATH=$scratch/$target "$python" -c "
import sb3_extra
assert '$target' in sb3_extra.__file__, sb3_extra.__file__
sb3_extra.SDAC('MlpPolicy', 'Pendulum-v1').learn(608).save('agent')
assert sb3_extra.load('agent', allow_pickle=False).num_timesteps == 608
"
done
PYTHONPATH=$scratch/from-wheel "$python" from-wheel/bin/sb3-extra train --algo sdac --env Pendulum-v1 -n 600 --verbose 0
