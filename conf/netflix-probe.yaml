# The Netflix Prize data, tested on its probe set. NOT TESTED on the real data, only on samples of its file layout.
#   tempcf featurize --config conf/netflix-probe.yaml --out out/netflix/features
#   tempcf train --config conf/netflix-probe.yaml --model timesvdpp --out out/netflix/timesvdpp
#   tempcf evaluate --config conf/netflix-probe.yaml --model-dir out/netflix/timesvdpp
# Koren's published runs also used the test pairs as implicit feedback, so expect different results, especially for `frequency`.
ratings: data/netflix/training_set
format: netflix
holdout: pairs:data/netflix/probe.txt
features: out/netflix/features
rank: 50
