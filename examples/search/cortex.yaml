apis:
  - name: embed
    predictor:
      models: {path: hf://sentence-transformers/all-MiniLM-L6-v2}
  - name: rerank
    predictor:
      models: {path: hf://cross-encoder/ms-marco-MiniLM-L6-v2}
  - name: search
    calls: [embed, rerank]
    predictor:
      path: predictor.py
      threads_per_process: 8
