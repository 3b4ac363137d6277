# Only for an image that needs more than `tpuflow image settings.yaml --code .` puts in it, such as
# system packages. Set `image` in settings.yaml to what you build from this.
#   tpuflow image settings.yaml --set image=tpuflow:base --no-push
#   docker build --tag IMAGE . && docker push IMAGE
ARG BASE=tpuflow:base
FROM ${BASE}

USER root
COPY requirements.txt /opt/code/
RUN pip install --no-cache-dir -c /opt/locks/cpu.txt -r /opt/code/requirements.txt
COPY *.py /opt/code/
RUN chmod -R a+rX /opt/code
USER 1000:1000
