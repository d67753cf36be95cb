#!/usr/bin/env bash
# Run the tests on other versions of our libraries, which micromamba fetches from conda-forge.
# Usage: tests/other_stacks.sh mmcv|oldest|newest [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
  mmcv) packages=('python=3.11' 'mmcv=2.2.0=cpu*' 'torchvision=*=cpu*') ;;
  oldest) packages=('python=3.10' 'pytorch=2.7.*=cpu*' 'torchvision=*=cpu*') ;;
  newest) packages=('python=3.14' 'pytorch=*=cpu*' 'torchvision=*=cpu*') ;;
  *) sed -n 3p "$0" >&2 && exit 2 ;;
esac
env="${ENVS:-.envs}/$1"
python="$env/bin/python"

[ -x "$python" ] || micromamba create -y -q -p "$(realpath -m "$env")" -c conda-forge pip "${packages[@]}"
if ! cmp -s setup.cfg "$env/setup.cfg"; then
  "$python" - > "$env/requirements.txt" <<'END'
from configparser import ConfigParser

setup = ConfigParser()
setup.read('setup.cfg')
print(setup['options']['install_requires'], setup['options.extras_require']['dev'])
END
  # mmcv-lite would overwrite the compiled mmcv.
  [ "$1" != mmcv ] || sed -i '/^mmcv-lite/d' "$env/requirements.txt"
  "$python" -m pip install -q --no-compile -r "$env/requirements.txt"
  # MMDetection 3.3 refuses mmcv 2.2 by its number alone, so its users raise the limit.
  [ "$1" != mmcv ] || sed -i "s/^mmcv_maximum_version = .*/mmcv_maximum_version = '2.3.0'/" \
    "$env"/lib/python3.11/site-packages/mmdet/__init__.py
  cp setup.cfg "$env/setup.cfg"
fi
PATH="$(realpath "$env/bin"):$PATH" PYTHONPATH="$PWD" OMP_NUM_THREADS=1 "$python" -m pytest --quiet "${@:2}"
