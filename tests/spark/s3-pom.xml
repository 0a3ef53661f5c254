<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>stepwatch</groupId>
  <artifactId>test-spark-s3</artifactId>
  <version>1</version>
  <dependencies>
    <!-- The version of the Hadoop jars that Spark ships. -->
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-aws</artifactId>
      <version>3.5.0</version>
    </dependency>
  </dependencies>
</project>
