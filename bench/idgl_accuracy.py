"""The accuracy tables of IDGL: `python bench/idgl_accuracy.py tables --root data`.

It takes the options of models_accuracy.py, and resumes in the same way.
"""

import models_accuracy

MODELS = ["idgl", "idgl-anchor", "knn-gcn"]
ABLATIONS = [f"idgl --preset {x}" for x in ("no-regularizer", "no-iteration", "fixed-iterations")]
SMALL = [f"--dataset {name} --seeds 5" for name in ("Wine", "Cancer", "Digits")]
TABLES = {
    "tables": (MODELS, SMALL),
    "citations": (MODELS[:2], [f"--dataset {name} --seeds 3" for name in ("Cora", "CiteSeer")]),
    "text": (["idgl", "knn-gcn", "bilstm"], ["--dataset 20News", "--dataset MRD"]),
    "ablations": (["idgl", *ABLATIONS, "idgl --set top_k=20"], SMALL),
    "robustness": (["gcn", "idgl"], models_accuracy.TABLES["robustness"][1]),
}

if __name__ == "__main__":
    models_accuracy.TABLES = TABLES
    models_accuracy.main()
