# From the repository's root:
#   docker build --file examples/kubernetes/Dockerfile --tag horovod-ng-example .

FROM python:3.12-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libgloo-dev
COPY . /source
RUN HOROVOD_WITH_GLOO=1 pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgloo-dev openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl torch scikit-learn

# For an MPIJob, whose launcher reaches the workers through ssh.
RUN mkdir -p /run/sshd
COPY examples/kubernetes/ssh.conf /etc/ssh/ssh_config.d/
COPY examples/kubernetes/sshd.conf /etc/ssh/sshd_config.d/

WORKDIR /srv/horovod
COPY examples/digits.py examples/kubernetes/elastic_regression.py ./
