# One image for every service and for nodes. Build it from the repository's root.
FROM python:3.12-slim

WORKDIR /opt/elastrain
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY services services
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home elastrain \
    && install -d -o elastrain -m 700 /var/lib/elastrain

USER elastrain
WORKDIR /var/lib/elastrain
ENV ELASTRAIN_HOME=/var/lib/elastrain
ENTRYPOINT ["elastrain"]
