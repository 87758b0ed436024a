# tempcf run --config conf/movielens.yaml
# Any MovieLens size. The preset also reads the movies file next to the ratings.
ratings: data/ml-1m/ratings.dat
holdout: latest:0.1
method: bayes
top: 10
out: out/movielens
