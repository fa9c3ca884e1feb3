# A farm on hosts that you can reach by ssh. Fill in the lines marked "yours"; docs/guide/ray-cluster.md has the rest.
#
#   ssh-keygen -t ed25519 -N '' -f ~/.ssh/compile-farm     # once; then ssh-copy-id -i it to each host
#   ray up cluster.yaml
#   ray submit cluster.yaml jobs/submit.py -- jobs/nightly.yaml
#   ray rsync-down cluster.yaml '~/build/' build/
#
# Each host needs Linux, rsync, and the same Python (3.11 or later, with venv) as `python3`.
cluster_name: compile-farm
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10                    # yours
  worker_ips: [192.0.2.11, 192.0.2.12]   # yours

auth:
  ssh_user: builder                      # yours
  # Ray copies this key to the head, which sets up the workers. So it must open these hosts and nothing else.
  ssh_private_key: ~/.ssh/compile-farm

# These go to every host, so keep models out of them: they belong on the head.
file_mounts:
  ~/compile-farm/farm: farm
  ~/compile-farm/passes: passes
  ~/compile-farm/runtime: runtime
  ~/compile-farm/workers: workers
  ~/compile-farm/pyproject.toml: pyproject.toml
  ~/compile-farm/README.md: README.md
  ~/jobs: jobs
rsync_exclude: [__pycache__]

setup_commands:
  - test -x ~/.farm-env/bin/pip || python3 -m venv ~/.farm-env
  # The install source. Add [s3] for a cache on S3, or --no-index --find-links DIR on hosts that are offline.
  - ~/.farm-env/bin/pip install --quiet ~/compile-farm
  # Ray runs each command, and `ray submit` its script, in a fresh shell that reads ~/.bashrc.
  - |
    printf 'export %s\n' 'PATH=~/.farm-env/bin:$PATH' RAY_AUTH_MODE=token \
      RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL= > ~/.farm-env/profile
  - grep -qs .farm-env/profile ~/.bashrc || echo '. ~/.farm-env/profile' >> ~/.bashrc

# Each node goes by the address at which ssh reached it. With the local provider, Ray's newer autoscaler
# loses track of the head and leaves a worker out.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
