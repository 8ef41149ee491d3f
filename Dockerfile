# megalign on NVIDIA's PyTorch image. The build is untested: see docs/install.md.
#   docker build -t megalign .
ARG NGC=26.03
FROM nvcr.io/nvidia/pytorch:${NGC}-py3

ARG EXTRAS=serve,wandb
COPY . /opt/megalign
RUN bash /opt/megalign/scripts/install_beside_torch.sh "${EXTRAS}"

WORKDIR /workspace
