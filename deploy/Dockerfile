# From the repository's root: docker build -f deploy/Dockerfile -t omni .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path launcher --root /built && strip /built/bin/omni-launch \
    && deploy/notices.sh >THIRD-PARTY-NOTICES

# NVIDIA's wheels have each library without the rest of the toolkit. cuBLAS is CUDA 13.2's, since FP8 on a GeForce
# could access illegal memory before it. NCCL is the first that can send several messages to one peer at once.
FROM python:3.13-slim-bookworm AS cuda
RUN pip install --no-cache-dir --no-deps --target /wheels \
    nvidia-cublas==13.4.1.3 \
    nvidia-cuda-nvrtc==13.0.88 \
    nvidia-cudnn-cu13==9.19.0.56 \
    nvidia-nccl-cu13==2.29.7 \
    && mkdir /licenses && cp -r /wheels/*.dist-info /licenses

FROM debian:bookworm-slim
COPY --from=cuda \
    /wheels/nvidia/cu13/lib/libcublasLt.so.13 \
    /wheels/nvidia/cu13/lib/libnvrtc.so.13 \
    /wheels/nvidia/cu13/lib/libnvrtc-builtins.so.13.0 \
    /wheels/nvidia/cudnn/lib/libcudnn*.so.9 \
    /wheels/nvidia/nccl/lib/libnccl.so.2 \
    /usr/local/lib/
COPY --from=cuda /licenses /usr/local/share/doc/
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/LICENSE /source/THIRD-PARTY-NOTICES /usr/local/share/doc/omni/
COPY --from=build /built/bin/omni-launch /usr/local/bin/
RUN useradd --uid 10001 --user-group --home-dir /cache omni && install -d -o omni -g omni /cache

# The driver comes from the host. Some clusters mount it in /usr/local/nvidia without telling the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    XDG_CACHE_HOME=/cache \
    OMNI_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
EXPOSE 8000 50051
ENTRYPOINT ["omni-launch"]
