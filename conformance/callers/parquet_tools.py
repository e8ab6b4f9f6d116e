"""Writes and reads Parquet with DuckDB or Spark.

python parquet_tools.py duckdb|spark write FOLDER
python parquet_tools.py duckdb|spark read PATH...    prints each column's type and first value
"""

import json
import sys

DUCKDB_ROW = """
SELECT 1 AS n, 'é' AS text, 1.5::FLOAT AS single, 18446744073709551615::UBIGINT AS big,
  12345678901234567.89::DECIMAL(20, 2) AS amount, 1.25::DECIMAL(4, 2) AS price,
  TIMESTAMP_NS '2024-01-31 10:00:00.123456789' AS fine, TIMESTAMP_S '2024-01-31 10:00:00' AS coarse,
  TIMESTAMPTZ '2024-01-31 10:00:00+00' AS zoned, DATE '9999-12-31' AS until,
  TIME '10:00:00.5' AS clock, 'infinity'::TIMESTAMP AS never, '-infinity'::DATE AS always,
  INTERVAL '14 months 3 days 4.5 seconds' AS wait, [INTERVAL 1 DAY, NULL] AS waits,
  UUID '550e8400-e29b-41d4-a716-446655440000' AS id,
  {'id': UUID '550e8400-e29b-41d4-a716-446655440000', 'on': [DATE '2024-01-31']} AS item,
  [[1, NULL], []] AS lists, [1.5, 2.5]::FLOAT[2] AS vector, MAP {'a': [1]} AS counts,
  'b'::ENUM('a', 'b') AS choice, '{"a": [1]}'::JSON AS document, '\\xFF'::BLOB AS data,
  NULL AS nothing, 'São Paulo/SP' AS city, 2024 AS year
"""
SPARK_ROW = """
SELECT 1 AS n, 'é' AS text, 1.5F AS single, 1Y AS tiny,
  CAST('12345678901234567.89' AS DECIMAL(20, 2)) AS amount, 1.25 AS price,
  TIMESTAMP '2024-01-31 10:00:00.123456' AS zoned, TIMESTAMP '9999-12-31 00:00:00' AS until,
  TIMESTAMP_NTZ '2024-01-31 10:00:00' AS local, DATE '2024-01-31' AS day,
  INTERVAL '1 02:00:00' DAY TO SECOND AS wait, INTERVAL '1-2' YEAR TO MONTH AS term,
  array(INTERVAL '1' DAY, NULL) AS waits,
  named_struct('a', 1, 'at', array(TIMESTAMP '9999-12-31 00:00:00')) AS item,
  array(array(1, NULL), array()) AS lists, map('a', array(1)) AS counts, X'FF' AS data,
  CAST(NULL AS STRING) AS nothing, 'São Paulo/SP' AS city, 2024 AS year
"""


def duckdb_write(folder):
    import duckdb

    duckdb.sql(f"COPY ({DUCKDB_ROW}) TO '{folder}/plain.parquet'")
    duckdb.sql(f"COPY ({DUCKDB_ROW}) TO '{folder}/v2.parquet' (PARQUET_VERSION V2, CODEC zstd)")
    duckdb.sql(
        f"COPY ({DUCKDB_ROW}) TO '{folder}/parts' (FORMAT parquet, PARTITION_BY (city, year))"
    )


def duckdb_read(path):
    import duckdb

    table = duckdb.read_parquet(path)
    row = table.select("COLUMNS(*)::VARCHAR").fetchall()[0]
    return dict(zip(table.columns, zip(map(str, table.types), row, strict=True), strict=True))


def spark():
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.session.timeZone": "UTC",
    }
    return SparkSession.builder.config(map=settings).getOrCreate()


def spark_write(folder):
    from pyspark.ml.linalg import Vectors

    row = spark().sql(SPARK_ROW)
    row.write.parquet(f"{folder}/plain")
    row.write.partitionBy("city", "year").parquet(f"{folder}/parts")
    row.limit(0).write.mode("append").parquet(f"{folder}/plain")
    vectors = [(Vectors.dense(1.5, 0.0),), (Vectors.sparse(2, {1: 2.5}),)]
    spark().createDataFrame(vectors, ["features"]).write.parquet(f"{folder}/vectors")
    spark().conf.set("spark.sql.parquet.writeLegacyFormat", "true")
    row.drop("lists").write.parquet(f"{folder}/legacy")  # pyarrow refuses such lists of lists


def spark_read(path):
    table = spark().read.parquet(path)
    row = table.selectExpr(*(f"CAST(`{name}` AS STRING)" for name in table.columns)).first()
    return {name: (kind, x) for (name, kind), x in zip(table.dtypes, row, strict=True)}


tool, action, *paths = sys.argv[1:]
print(json.dumps([globals()[f"{tool}_{action}"](path) for path in paths]))
