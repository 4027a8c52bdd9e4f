# One image for every service and for nodes. Build it from the repository's root.
FROM python:3.12-slim

# For jobs with a git+ requirement.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/elastrain
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY sdk/python sdk/python
COPY cluster cluster
COPY runtime runtime
COPY services services
# Nodes with GPUs need "postgres,gpu".
ARG EXTRAS=postgres
RUN pip install --no-cache-dir -c requirements.txt ".[$EXTRAS]" \
    && useradd --uid 10001 --no-create-home --home-dir /var/lib/elastrain elastrain \
    && install -d -o elastrain -g elastrain -m 700 /var/lib/elastrain

# A node overrides this with root, to give each user's jobs an account of their own.
USER 10001
WORKDIR /var/lib/elastrain
ENV ELASTRAIN_HOME=/var/lib/elastrain
ENTRYPOINT ["elastrain"]
