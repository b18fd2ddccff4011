FROM python:3.13-slim
WORKDIR /app
COPY algorithm.py .
USER 65534
