# `tpuflow image` builds this, from a folder that holds the package as tpuflow/ and yours as code/.
ARG BASE=docker.io/library/ubuntu:24.04
FROM ${BASE}

# PyTorch/XLA needs Python's shared library, which the package python3 does not bring.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        "libpython$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')" \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PYTHONUTF8=1

# cpu, tpu or gpu
ARG VARIANT=tpu
COPY tpuflow/image/*.txt /opt/locks/
RUN pip install --no-cache-dir --no-deps -r /opt/locks/${VARIANT}.txt

COPY code/requirements.txt /opt/code/
RUN pip install --no-cache-dir -c /opt/locks/${VARIANT}.txt -r /opt/code/requirements.txt \
    && pip check

COPY tpuflow /opt/tpuflow/tpuflow
COPY code /opt/code
# A path file puts both after the standard library, so that your modules cannot hide it.
RUN printf '/opt/tpuflow\n/opt/code\n' > "$(echo /opt/venv/lib/*/site-packages)/tpuflow.pth" \
    && python3 -m compileall -q /opt/tpuflow \
    && install -d -o 1000 -g 1000 /home/tpuflow /gcs /s3 /minio \
    && { getent passwd 1000 || useradd --uid 1000 --home-dir /home/tpuflow tpuflow; }

# Where GKE mounts the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV HOME=/home/tpuflow TPUFLOW_CODE_PATH=/opt/code
WORKDIR /home/tpuflow
USER 1000:1000
