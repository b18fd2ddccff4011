import joblib
from matplotlib.figure import Figure
from sklearn import datasets, metrics, model_selection, svm

from nexus.client import Client, Env, File


def fit(c: float, gamma: float) -> dict[str, object]:
    x, x_test, y, y_test = model_selection.train_test_split(*datasets.load_digits(return_X_y=True))
    joblib.dump(model := svm.SVC(C=c, gamma=gamma).fit(x, y), "model.pkl")
    (plot := Figure()).subplots().matshow(metrics.confusion_matrix(y_test, model.predict(x_test)))
    plot.savefig("errors.png")
    return {"score": model.score(x_test, y_test), "model": File("model.pkl"), "plot": File("errors.png")}


grid = [{"c": 1.5**step, "gamma": gamma / 5000} for step in range(20) for gamma in range(1, 11)]
with Client.local() as nexus:
    table = nexus.map(fit, grid, env=Env(requirements=["matplotlib", "scikit-learn"])).to_pandas()
    print(table.nlargest(3, "score"), table["model"][table["score"].idxmax()].download("best.pkl"))
