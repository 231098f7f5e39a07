# What the three jobs share. torch's wheels bring CUDA's libraries, so it runs on GPUs and on CPUs.
ARG BASE=docker.io/library/python:3.15.1-slim-trixie
FROM ${BASE}

ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp USER=stillhouse \
    STILLHOUSE_CACHE=/tmp/stillhouse NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The heavy layer, which changes only with these two files.
COPY pyproject.toml constraints.txt /opt/source/
RUN cd /opt/source && python3 -m venv /opt/venv \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt hatchling \
    && useradd --uid 65532 --no-create-home --home-dir /tmp stillhouse

# The thin one.
COPY README.md /opt/source/
COPY lib /opt/source/lib
COPY jobs /opt/source/jobs
RUN pip install --no-cache-dir --no-index --no-deps --no-build-isolation /opt/source

USER 65532:65532
WORKDIR /tmp
