# tempcf run --config conf/google-local.yaml
# The preset converts category, price, location and opening hours to features.
ratings: data/google-local/review-Vermont.json.gz
items: data/google-local/meta-Vermont.json.gz
format: google-local
time_zone: America/New_York
out: out/google-local
