# The images of Cortex Serve. From the top of a clone:
#
#   docker build -f images/Dockerfile --target onnx-cpu -t cortex-serve:onnx-cpu .
#
# BASE is any image with a shell, and a python3 from 3.10 to 3.13 that has venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# The package's source, or its wheel.
ARG SOURCE=.
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY ${SOURCE} /source/
RUN python3 -m venv /opt/venv \
 && set -- /source/*.whl && { [ -f "$1" ] || set -- /source; } \
 && /opt/venv/bin/pip install "$1[fast]" \
 && /opt/venv/bin/pip uninstall --yes onnxruntime setuptools \
 && find /opt/venv/lib/*/site-packages/numpy -type d -name tests -prune -exec rm -r {} +

FROM ${BASE} AS base
COPY --from=build /opt/venv /opt/venv
RUN ln -s /opt/venv/lib/*/site-packages/cortex /opt/cortex \
 && echo 'cortex:x:65532:65532::/tmp:/usr/sbin/nologin' >> /etc/passwd \
 && echo 'cortex:x:65532:' >> /etc/group
# Nothing is written outside /tmp.
ENV PATH=/opt/venv/bin:${PATH} HOME=/tmp PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 ORT_DISABLE_TELEMETRY=1 \
    CORTEX_CACHE_DIR=/tmp/cortex/cache CORTEX_STATE_DIR=/tmp/cortex/state CORTEX_SERVING_PORT=8888
VOLUME /tmp
EXPOSE 8888
USER 65532:65532
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "-I", "-m", "cortex.serve.health"]
ENTRYPOINT ["/opt/cortex/serve/run.sh"]
CMD []

FROM base AS downloader
HEALTHCHECK NONE
ENTRYPOINT ["cortex", "download"]

FROM base AS tensorflow
USER 0
RUN pip install "tensorflow$([ "$(uname -m)" != x86_64 ] || echo -cpu)>=2.16"
USER 65532:65532

FROM base AS onnx-gpu
USER 0
RUN pip install 'onnxruntime-gpu[cuda,cudnn]>=1.23,<2'
USER 65532:65532
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS python

FROM base AS onnx-cpu
USER 0
RUN pip install 'onnxruntime>=1.23,<2' \
 && rm -rf /opt/venv/lib/*/site-packages/onnxruntime/capi/libonnxruntime.so*
USER 65532:65532
